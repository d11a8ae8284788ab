//! Which atomics a job has, on links and networks that lack some.

use shmem_api::SignalOp;
use shmem_gpu::internal::{Atomics, Driver, Library, RawSignal};
use shmem_platform::internal::search;

use super::calls::{HEAP, ON, start};
use super::*;

impl Machine {
    pub(super) fn with_nvml(&mut self) -> &mut Self {
        self.build("driver/libnvidia-ml.so.1", include_str!("nvml.c"), &[], "");
        self
    }
}

#[test]
fn no_signal_add_reaches_the_library_unless_a_transport_runs() {
    const PLUGIN: &str = "nvshmem_transport_ibrc.so.3";
    for_each(
        &[("none", "1", false), ("ibrc", "0", false), ("ibrc", "1", true)],
        |(transport, adapter, _), machine| {
            machine.with_nvshmem().set("NVSHMEM_REMOTE_TRANSPORT", transport);
            machine.set("STAND_IN_ADAPTER", adapter);
            machine.build(&format!("home/lib/{PLUGIN}"), "int plugin;", &[], "");
        },
        |&(.., has_adds)| {
            let (mut library, _) = start();
            assert_eq!(library.network_atomics() != Atomics::None, has_adds);
            assert_eq!(search::loaded(PLUGIN).is_some(), has_adds);
            // SAFETY: the stand-in touches no memory.
            let both = |op| unsafe {
                [None, Some((0, 0, 8))]
                    .map(|put| library.signal(RawSignal { word: HEAP, op, pe: 0, put }, ON))
            };
            assert_eq!(both(SignalOp::Set(1)), [Ok(()), Ok(())]);
            assert_eq!(take_calls().len(), 2);
            let errors: Vec<_> =
                both(SignalOp::Add(1)).into_iter().filter_map(Result::err).collect();
            assert_eq!((take_calls().len(), errors.len()), if has_adds { (2, 0) } else { (0, 2) });
            for error in errors {
                assert!(matches!(error, Error::Unsupported { .. }));
                assert_mentions(error, &["PCIe", "NVSHMEM_REMOTE_TRANSPORT=ibrc"]);
            }
        },
    );
}

#[test]
fn infiniband_has_all_atomics_only_with_a_working_gdrcopy() {
    const GDRCOPY: &str = "#include \"stand_in.h\"
        long gdr_open(void) { return setting(\"STAND_IN_GDRDRV\", 1); }
        int gdr_close(long handle) { return 0; }";
    const LOADED: (&str, &str) = ("STAND_IN_LOADS_GDRCOPY", "1");
    for_each(
        &[
            (&[][..], Atomics::Adds),
            (&[LOADED], Atomics::All),
            (&[LOADED, ("STAND_IN_GDRDRV", "0")], Atomics::Adds),
            (&[LOADED, ("NVSHMEM_DISABLE_GDRCOPY", "1")], Atomics::Adds),
            (&[("NVSHMEM_REMOTE_TRANSPORT", "IBDEVX")], Atomics::All),
            (&[("NVSHMEM_IB_ENABLE_IBGDA", "1"), ("STAND_IN_IBGDA", "1")], Atomics::All),
            (&[("NVSHMEM_IB_ENABLE_IBGDA", "1")], Atomics::Adds),
        ],
        |(variables, _), machine| {
            machine.build("driver/libgdrapi.so.2", GDRCOPY, &[], "");
            machine.with_nvshmem().set("STAND_IN_REMOTE", "1").command.envs(variables.to_vec());
            machine.build("home/lib/nvshmem_transport_ibgda.so.3", "int plugin;", &[], "");
        },
        |(_, expected)| assert_eq!(start().0.network_atomics(), *expected),
    );
}

#[test]
fn a_link_is_judged_alike_whether_or_not_cuda_sees_the_peer() {
    for_each(
        &[("1", "1"), ("1", "0"), ("2", "1"), ("2", "0")],
        |(visible, nvlink), machine| {
            machine.with_nvshmem().with_nvml();
            machine.set("STAND_IN_GPUS", visible).set("STAND_IN_NVLINK", nvlink);
        },
        |&(_, nvlink)| {
            let (_, gpu) = start();
            assert_eq!(gpu.has_atomics_to(b"0000:01:00.0\0\0\0\0"), nvlink == "1");
            assert!(!gpu.has_atomics_to(b"0000:07:00.0\0\0\0\0"));
        },
    );
}

#[test]
fn one_host_keeps_its_transport_only_where_that_brings_atomics() {
    const ALL: [&str; 4] = ["infiniband/uverbs0", "nvidia0", "nvidia1", "nvidiactl"];
    for_each(
        &[("0", "", true), ("1", "", false), ("0", ALL[0], false), ("0", ALL[1], false)],
        |&(nvlink, absent, _), machine| {
            machine.with_nvml().set("STAND_IN_NVLINK", nvlink);
            for device in ALL.into_iter().filter(|&device| device != absent) {
                fs::write(machine.path(&format!("dev/{device}")), "").unwrap();
            }
        },
        |&(.., is_kept)| {
            assert_eq!(
                crate::library::defaults::no_network(here("dev").as_ref()).is_none(),
                is_kept
            );
        },
    );
}

#[test]
fn ucx_has_no_atomics_with_neither_an_adapter_nor_gdrcopy() {
    isolated!(|machine| machine.set("NVSHMEM_REMOTE_TRANSPORT", "ucx"), {
        assert_eq!(
            [false, true].map(crate::library::network::atomics),
            [Atomics::None, Atomics::All]
        );
    });
}
