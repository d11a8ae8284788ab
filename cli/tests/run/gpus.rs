use rustix::process::Signal;

use crate::sandbox::{Sandbox, eventually, signal};

const CONTROL: &str = "nvidia-cuda-mps-control";

/// Like the real one, it leaves a daemon in a new session, and takes commands on stdin.
const STAND_IN: &str = r#"
if [ "$1" = -d ]; then
    [ -d "$CUDA_MPS_PIPE_DIRECTORY" ] && [ -d "$CUDA_MPS_LOG_DIRECTORY" ] || exit 1
    setsid sleep 600 & note daemon $!
    echo "start $CUDA_VISIBLE_DEVICES" >> calls
else
    cat >> calls
    [ -e deaf ] || kill $(cat pid.daemon)
fi"#;

const SHOW: &str = r#"[ $R != 0 ] || echo ${SHMEM_SHARE_GPU:--} \
    ${CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:--} ${CUDA_DEVICE_MAX_CONNECTIONS:--} \
    ${CUDA_VISIBLE_DEVICES:--} $(basename ${CUDA_MPS_PIPE_DIRECTORY:--})"#;

fn with_mps() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.install(CONTROL, STAND_IN);
    sandbox
}

fn nvshmem(rest: &str) -> String {
    format!("--backend NVSHMEM --assume-gpus 2 {rest}")
}

#[test]
fn pes_that_outnumber_the_gpus_get_a_private_daemon() {
    for (n_pes, expected) in [(5, "on 33 8 - mps"), (18, "on 11 - - mps")] {
        let sandbox = with_mps();
        let mut command = sandbox.script(&nvshmem(&format!("-n {n_pes}")), SHOW);
        let ended = sandbox.complete(command.env("CUDA_VISIBLE_DEVICES", "4,6"));
        assert_eq!(ended.lines(), [expected]);
        let line = format!("anyshmem: {n_pes} PEs share 2 GPUs through a private MPS daemon\n");
        assert_eq!(ended.stderr, line);
        assert_eq!(sandbox.read("calls"), "start 4,6\nquit\n");
    }
}

#[test]
fn no_daemon_starts_unless_it_is_needed_and_wanted() {
    let sandbox = with_mps();
    let shown = |args: &str, env: &[(&str, &str)]| {
        let ended = sandbox.complete(sandbox.script(args, SHOW).envs(env.iter().copied()));
        ended.lines().concat()
    };
    assert_eq!(shown(&nvshmem("-n 2"), &[]), "- - 32 - -");
    assert_eq!(shown("--assume-gpus 1 -n 4", &[]), "- - 32 - -");
    assert_eq!(shown(&nvshmem("-n 4 --no-mps"), &[]), "on - - - -");
    let own = [("CUDA_MPS_PIPE_DIRECTORY", "theirs"), ("CUDA_DEVICE_MAX_CONNECTIONS", "3")];
    assert_eq!(shown(&nvshmem("-n 4"), &own), "on 50 3 - theirs");

    let mut forbidden = sandbox.script(&nvshmem("-n 4"), SHOW);
    sandbox.complete(forbidden.env("SHMEM_SHARE_GPU", "off")).assert(1, "SHMEM_SHARE_GPU is off");
    assert_eq!(sandbox.read("calls"), "");
}

#[test]
fn without_a_working_mps_the_pes_take_turns_and_the_line_says_why() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.script(&nvshmem("-n 3"), "echo $SHMEM_SHARE_GPU$CUDA_MPS_PIPE_DIRECTORY");
    command.env("PATH", sandbox.path("bin"));
    sandbox.complete(&mut command).assert(0, "is not on PATH");

    sandbox.install(CONTROL, "echo no licence >&2; exit 4");
    let ended = sandbox.complete(&mut command);
    ended.assert(0, "no licence");
    assert_eq!(ended.lines(), ["on"; 3]);
}

#[test]
fn a_daemon_that_ignores_quit_is_killed() {
    let sandbox = with_mps();
    sandbox.complete(&mut sandbox.script(&nvshmem("-n 3"), "touch deaf; exit 2")).assert(2, "MPS");
    assert_eq!(sandbox.read("calls"), "start \nquit\n");
}

#[test]
fn the_daemon_is_stopped_when_the_launcher_is_killed() {
    let sandbox = with_mps();
    let mut launcher = sandbox.script(&nvshmem("-n 3"), "note $R $$; sleep 600").spawn().unwrap();
    sandbox.wait_for(&["pid.0", "pid.1", "pid.2", "pid.daemon"]);
    signal(&launcher, Signal::KILL);
    launcher.wait().unwrap();
    eventually("the clean-up", || sandbox.leftovers().is_empty());
    assert_eq!(sandbox.read("calls"), "start \nquit\n");
}
