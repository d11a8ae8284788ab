//! Real launchers and a real OpenSHMEM library, on the test hosts of `hosts.sh`.

use std::time::Duration;

use libtest_mimic::Trial;

use crate::job::{Ended, run};

const MPIRUN: &str = "mpirun.openmpi --oversubscribe --bind-to none";
const OSHRUN: &str = "oshrun --oversubscribe --bind-to none -x SHMEM_BACKEND=openshmem";
/// Two of Open MPI's `mpirun` that start at once can fail to make the folder that they would share.
const OWN_FOLDER: &str = "OMPI_MCA_orte_tmpdir_base=$(mktemp -d $TMPDIR/ompi.XXXXXX)";

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        the_mock_conforms_under_open_mpi,
        the_mock_conforms_under_mpich,
        openshmem_conforms_on_one_host,
        openshmem_conforms_across_two_hosts,
        random_programs_give_the_models_results_on_the_mock_and_on_open_mpi,
        the_innermost_of_nested_launchers_counts,
        jobs_at_once_keep_apart,
        torchruns_agents_meet_through_its_store,
        a_launcher_that_gives_no_size_is_refused,
        a_pe_that_exits_with_0_under_mpirun_is_named_promptly,
        two_hosts_with_two_pes_each_reduce,
        a_pe_that_makes_no_call_still_serves_another_host,
        the_mock_is_refused_across_hosts,
        a_one_host_job_exposes_no_socket_or_segment,
        openshmem_runs_alone_and_refuses_other_launchers,
        a_missing_or_wrong_library_is_explained,
        a_failure_on_openshmem_ends_the_job_and_is_named,
        a_pe_that_is_absent_on_openshmem_is_named,
        a_frozen_host_is_named,
        an_exit_with_no_finish_is_clean_on_openshmem,
        a_full_openshmem_heap_names_its_setting,
        full_file_systems_never_give_sigbus,
        a_control_groups_cap_is_an_error,
    })
}

#[track_caller]
fn on_one_host(command: &str) -> Ended {
    run(&format!("$TESTS/hosts.sh one {command}"))
}

#[track_caller]
fn on_two_hosts(pes_each: usize, command: &str) -> Ended {
    run(&format!(
        "$TESTS/hosts.sh two oshrun -H 10.77.0.1:{pes_each},10.77.0.2:{pes_each} -np {} \
         --mca plm_rsh_agent \"$TESTS/hosts.sh ssh\" --mca rtc ^hwloc --bind-to none \
         --mca mpi_yield_when_idle 1 --mca btl self,tcp -x UCX_TLS=tcp,self -x UCX_NET_DEVICES=eth0 \
         -x SHMEM_BACKEND=openshmem {command}",
        2 * pes_each
    ))
}

#[track_caller]
fn assert_conforms(ended: &Ended, heading: &str) {
    ended.succeeded(heading, 1);
    ended.succeeded(" passed, 0 failed", 1);
    let passed = ended.stdout.lines().filter(|line| line.starts_with("ok ")).count();
    assert!(passed > 100, "{ended}");
    print!("{} ", ended.stdout.lines().last().unwrap());
}

fn the_mock_conforms_under_open_mpi() {
    assert_conforms(&on_one_host(&format!("{MPIRUN} -np 3 anyshmem selftest")), "under Open MPI");
}

fn the_mock_conforms_under_mpich() {
    assert_conforms(&on_one_host("mpirun.mpich -np 2 anyshmem selftest"), "under MPICH");
}

/// Each case that needs a world of its own gets a job of its own. Only kernels may be skipped.
fn assert_openshmem_conforms(launch: impl Fn(&str) -> Ended, heading: &str) {
    let ended = launch("anyshmem selftest");
    assert_conforms(&ended, "testing openshmem");
    ended.succeeded(heading, 1);
    let skips = ended.stdout.lines().filter(|line| line.starts_with("skip "));
    for line in skips.filter(|line| !line.contains("kernels::")) {
        let (name, reason) = line.split_once(" s  ").unwrap().1.split_once(": ").unwrap();
        assert!(reason.ends_with("run this case by its name"), "{line}");
        launch(&format!("anyshmem selftest {name}")).succeeded("1 passed, 0 failed, 0 skipped", 1);
    }
}

fn openshmem_conforms_on_one_host() {
    let launch = |command: &str| on_one_host(&format!("{OSHRUN} -np 2 {command}"));
    assert_openshmem_conforms(launch, "peer access native");
}

fn openshmem_conforms_across_two_hosts() {
    assert_openshmem_conforms(|command| on_two_hosts(1, command), "peer access missing");
}

/// A seed fixes the programs, and every element of every buffer is compared with one model.
fn random_programs_give_the_models_results_on_the_mock_and_on_open_mpi() {
    for launcher in [MPIRUN, OSHRUN] {
        let selftest = "anyshmem selftest --full --seed 2024 random_programs";
        on_one_host(&format!("{launcher} -np 3 {selftest}")).succeeded("1 passed, 0 failed, 0", 1);
    }
}

fn the_innermost_of_nested_launchers_counts() {
    for (outer, inner) in [
        (MPIRUN, "anyshmem run -n 3 --"),
        ("mpirun.mpich", "anyshmem run -n 3 --"),
        ("anyshmem run", "mpirun.mpich -n 3"),
        ("anyshmem run", &format!("sh -c '{OWN_FOLDER} exec $*' sh {MPIRUN} -n 3")),
    ] {
        on_one_host(&format!("{outer} -n 2 {inner} $PE sum")).succeeded("with 3 PEs", 6);
    }
}

fn jobs_at_once_keep_apart() {
    let jobs = format!(
        "for n in 2 3; do {OWN_FOLDER} {MPIRUN} -n $n $PE sum & mpirun.mpich -n $n $PE sum & done"
    );
    let ended = on_one_host(&format!("sh -c '{jobs}; wait'"));
    ended.succeeded("with 2 PEs", 4);
    ended.succeeded("with 3 PEs", 6);
}

/// Each agent stands for a host.
fn torchruns_agents_meet_through_its_store() {
    for options in [
        "--master-addr $host --node-rank $node",
        "--rdzv-backend c10d --rdzv-endpoint $host:29400 --local-addr 127.0.0.1 \
             --rdzv-conf is_host=$((1 - node))",
    ] {
        let agent =
            format!("torchrun --nnodes 2 --nproc-per-node 2 {options} --no-python $PE meet");
        let agents = format!(
            "node=0 host=127.0.0.1; {agent} & node=1 host=localhost; {agent} && wait $! && \
             rm -rf $TMPDIR/torchelastic_* $TMPDIR/torchinductor_*"
        );
        on_one_host(&format!("sh -c '{agents}'")).succeeded("met 4 PEs, 2 here", 4);
    }
}

fn a_launcher_that_gives_no_size_is_refused() {
    let job = |program| on_one_host(&format!("mpirun.mpich -pmi-port -n 2 {program}"));
    job("$PE sum").failed(&["PMI_ID=", "RANK=$PMI_ID"]);
    job("sh -c 'RANK=$PMI_ID WORLD_SIZE=2 LOCAL_RANK=$PMI_ID SHMEM_JOB_ID=1 $PE sum'")
        .succeeded("with 2 PEs", 2);
}

fn a_pe_that_exits_with_0_under_mpirun_is_named_promptly() {
    for launcher in [&format!("{MPIRUN} --mca odls_base_sigkill_timeout 0"), "mpirun.mpich"] {
        let ended = on_one_host(&format!("{launcher} -n 3 $PE fail exit-0 1"));
        ended.failed(&["PE 1 failed: it exited"]);
        assert!(ended.since_fault() < crate::failures::PROMPTLY, "{ended}");
    }
}

fn two_hosts_with_two_pes_each_reduce() {
    on_two_hosts(2, "$PE sum").succeeded("on openshmem with 4 PEs, 2 here", 4);
}

fn a_pe_that_makes_no_call_still_serves_another_host() {
    on_two_hosts(1, "$PE read-a-sleeper").succeeded("read it", 1);
}

fn the_mock_is_refused_across_hosts() {
    on_two_hosts(1, "env SHMEM_BACKEND=mock $PE sum").failed(&["SHMEM_BACKEND=openshmem"]);
}

fn a_one_host_job_exposes_no_socket_or_segment() {
    for launcher in ["anyshmem run", OSHRUN] {
        on_one_host(&format!("{launcher} -n 2 $PE exposure")).succeeded("summed", 2);
    }
    on_one_host(&format!("{OSHRUN} -n 2 -x UCX_TLS=tcp,self $PE exposure")).failed(&["panicked"]);
}

fn openshmem_runs_alone_and_refuses_other_launchers() {
    on_one_host("env SHMEM_BACKEND=openshmem $PE exposure").succeeded("openshmem with 1 PEs", 1);
    for launcher in ["anyshmem run", "mpirun.mpich"] {
        let ended = on_one_host(&format!("env SHMEM_BACKEND=openshmem {launcher} -n 3 $PE sum"));
        ended.failed(&["of 3", "PE 0 of 1", "oshrun -np 3"]);
    }
}

fn a_missing_or_wrong_library_is_explained() {
    let with =
        |file| run(&format!("SHMEM_BACKEND=openshmem SHMEM_OPENSHMEM_LIBRARY={file} $PE sum"));
    with("./absent.so").failed(&["./absent.so", "Install Open MPI"]);
    with("libm.so.6").failed(&["libm.so.6 is no OpenSHMEM 1.4 library", "shmem_init_thread"]);
}

fn a_failure_on_openshmem_ends_the_job_and_is_named() {
    for (how, mention) in [
        ("error", "PE 1 failed: no luck"),
        ("panic", "PE 1 failed: it panicked: no luck"),
        ("kill", "rank 1"),
        ("exit-0", "PE 1 exited while"),
    ] {
        let program = format!("$PE fail {how} 1");
        for ended in [on_one_host(&format!("{OSHRUN} -n 2 {program}")), on_two_hosts(1, &program)] {
            ended.failed(&[mention]);
            assert!(ended.since_fault() < Duration::from_secs(15), "{ended}");
        }
    }
}

fn a_pe_that_is_absent_on_openshmem_is_named() {
    let ended = on_one_host(&format!("{OSHRUN} -x SHMEM_TIMEOUT=2 -n 3 $PE sleep-first 1"));
    ended.failed(&["which PE 1 never reached"]);
    let ended = on_two_hosts(1, "-x SHMEM_TIMEOUT=2 $PE stray sleep 1");
    ended.failed(&["which PE 1 never reached", "PE 1 entered alloc on the host"]);
    on_two_hosts(1, "$PE stray return 1").failed(&["PE 1 entered finish"]);
}

fn a_frozen_host_is_named() {
    on_two_hosts(1, "-x SHMEM_TIMEOUT=2 $PE fail stop 1").failed(&["for PE 1 to answer"]);
}

fn an_exit_with_no_finish_is_clean_on_openshmem() {
    on_one_host(&format!("{OSHRUN} -n 2 $PE exit-together")).succeeded("summed", 2);
    on_two_hosts(1, "$PE exit-together").succeeded("summed", 2);
}

fn a_full_openshmem_heap_names_its_setting() {
    let exhaust = |setting| on_one_host(&format!("env {setting} {OSHRUN} -n 2 $PE exhaust"));
    exhaust("").succeeded("SHMEM_SYMMETRIC_SIZE, which you can raise", 2);
    exhaust("SHMEM_SYMMETRIC_SIZE=0.3GiB").succeeded("full after 304 MiB", 2);
    exhaust("SHMEM_SYMMETRIC_SIZE=1000T").failed(&["SHMEM_SYMMETRIC_SIZE", "free memory"]);
}

fn full_file_systems_never_give_sigbus() {
    let small_shm = |job: &str| run(&format!("SHM_SIZE=16m $TESTS/hosts.sh one {job} $PE exhaust"));
    small_shm("env SHMEM_SYMMETRIC_SIZE=64M anyshmem run -n 2").succeeded("full after 64 MiB", 2);
    small_shm(&format!("env SHMEM_SYMMETRIC_SIZE=64M {OSHRUN} -n 2")).succeeded("full after 64", 2);

    for launcher in ["anyshmem run", "mpirun.mpich"] {
        let job = format!("mount -t tmpfs -o nr_inodes=1 full $TMPDIR && {launcher} -n 2 $PE sum");
        on_one_host(&format!("sh -c '{job}'")).failed(&["No space left on device"]);
    }
}

/// The group's files are stand-ins, because a real group would change the machine's own hierarchy.
fn a_control_groups_cap_is_an_error() {
    let capped = |job: &str| {
        on_one_host(&format!(
            "sh -ec 'mount -t tmpfs cap /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory
             echo 200000000 | tee memory.max > memory/memory.limit_in_bytes
             echo 0 | tee memory.current > memory/memory.usage_in_bytes; {job}'"
        ))
    };
    capped("anyshmem run -n 2 $PE refused 100000000")
        .succeeded("by the control group's memory limit", 2);
    capped(&format!("{OSHRUN} -n 2 $PE sum")).failed(&["SHMEM_SYMMETRIC_SIZE", "free memory"]);
}
