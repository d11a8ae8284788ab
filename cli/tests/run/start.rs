use std::io::Write;
use std::process::Stdio;

use shmem_platform::Launch;

use crate::sandbox::Sandbox;

#[test]
fn each_pe_gets_its_rank_the_backend_and_loopback_unless_the_user_chose() {
    let sandbox = Sandbox::new();
    let script = "echo $R/$ANYSHMEM_N_PES $SHMEM_BACKEND $NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME \
                  $NVSHMEM_REMOTE_TRANSPORT $ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME $(stat -c %a tmp/*)";
    let mut command = sandbox.script("-n 2 --backend theirs", script);
    let ended = sandbox.complete(command.env("NVSHMEM_REMOTE_TRANSPORT", "ucx"));
    assert_eq!(ended.lines(), ["0/2 theirs lo ucx lo 700", "1/2 theirs lo ucx lo 700"]);
    assert_eq!(ended.stderr, "");
}

#[test]
fn each_pe_gets_pytorchs_variables_unless_the_user_has_set_them() {
    let sandbox = Sandbox::new();
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR:$MASTER_PORT";
    let lines = |args, variables: &[(&str, &str)]| {
        let ended = sandbox.complete(sandbox.script(args, script).envs(variables.iter().copied()));
        ended.lines().join(", ")
    };
    let plain = lines("-n 2", &[]);
    let port: u16 = plain.rsplit(':').next().unwrap().parse().unwrap();
    assert_eq!(plain, format!("0/2 0 127.0.0.1:{port}, 1/2 1 127.0.0.1:{port}"));

    let chosen = [("MASTER_ADDR", "localhost"), ("MASTER_PORT", "7")];
    let shared = lines("-n 3 --backend rocshmem --assume-gpus 2", &chosen);
    assert_eq!(shared, "0/3 0 localhost:7, 1/3 1 localhost:7, 2/3 0 localhost:7");
    assert_eq!(lines("-n 1", &[("RANK", "3"), ("WORLD_SIZE", "4")]), "3/4 :");

    let outer = ["RANK", "ANYSHMEM_RANK", "WORLD_SIZE", "ANYSHMEM_N_PES", "MASTER_PORT"];
    let nested = lines("-n 1", &outer.map(|name| (name, "7")));
    assert!(nested.starts_with("0/1 0 127.0.0.1:") && !nested.ends_with(":7"), "{nested}");
}

#[test]
fn it_is_the_innermost_launcher_inside_another() {
    let sandbox = Sandbox::new();
    let outer = [("RANK", "3"), ("WORLD_SIZE", "4"), ("PMI_RANK", "0"), ("PMI_SIZE", "9")];
    let ended = sandbox.complete(sandbox.script("-n 2", "[ $R = 0 ] || env").envs(outer));
    let lines = ended.lines();
    let lookup = |name: &str| {
        lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).map(Into::into)
    };
    let launch = Launch::detect_with(lookup).unwrap().unwrap();
    assert_eq!((launch.launcher(), launch.rank(), launch.n_pes()), ("anyshmem run", 1, 2));
}

#[test]
fn stdin_goes_to_pe_0_alone() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.script("-n 3", "[ $R = 0 ] && await 1 2; echo $R:$(cat); touch $R");
    let mut launcher = command.stdin(Stdio::piped()).spawn().unwrap();
    launcher.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(sandbox.finish(launcher).lines(), ["0:hello", "1:", "2:"]);
}

#[test]
fn arguments_after_the_program_are_the_programs() {
    let sandbox = Sandbox::new();
    let ended = sandbox.complete(&mut sandbox.run("-n 1 echo a -n -np --backend --help"));
    assert_eq!(ended.lines(), ["a -n -np --backend --help"]);
}

#[test]
fn the_number_of_pes_can_be_given_as_to_other_launchers() {
    let sandbox = Sandbox::new();
    for flag in ["-np 2", "-np=2", "--np 2", "-n2", "--ntasks=2", "--nproc_per_node 2"] {
        let ended = sandbox.complete(&mut sandbox.run(&format!("{flag} echo -np 3")));
        assert_eq!(ended.lines(), ["-np 3"; 2], "{flag}");
    }
}

#[test]
fn the_largest_job_runs_under_the_usual_limit_on_open_files() {
    let sandbox = Sandbox::new();
    let script = r#"ulimit -Sn 1024; exec "$0" run -n 1024 printenv ANYSHMEM_RANK"#;
    let ended = sandbox.complete(sandbox.script("-n 1", script).arg(crate::sandbox::ANYSHMEM));
    let mut expected: Vec<_> = (0..1024).map(|rank| rank.to_string()).collect();
    expected.sort();
    assert_eq!(ended.lines(), expected);
}

#[test]
fn bad_requests_are_refused_with_their_values() {
    let sandbox = Sandbox::new();
    let refused = |args| sandbox.complete(&mut sandbox.run(args));
    refused("-n 0 true").assert(2, "0 is not in 1..=1024");
    refused("-n 1025 true").assert(2, "1025 is not in 1..=1024");
    refused("-n -1 true").assert(2, "'-1'");
    refused("-n 2").assert(2, "<PROGRAM>");
    refused("-n 2 no-such-program").assert(127, "cannot start \"no-such-program\"");
    refused("-n 2 ./tmp").assert(126, "must be an executable file");

    let with = |name, value| sandbox.complete(sandbox.run("-n 2 touch ran").env(name, value));
    with("SHMEM_TIMEOUT", "soon").assert(1, "SHMEM_TIMEOUT=\"soon\"");
    with("TMPDIR", "/tmp/absent/folder").assert(1, "set TMPDIR");
    assert!(!sandbox.path("ran").exists());
}
