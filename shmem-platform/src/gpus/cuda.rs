//! What the CUDA driver says of the visible devices. None of these calls needs a context.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::Path;

use libloading::os::unix::Library;
use shmem_api::platform::{Arch, Feature, Gpu, Platform};

use super::nvidia;
use crate::internal::search;

const NO_DEVICE: c_int = 100;

/// The `CU_DEVICE_ATTRIBUTE_*` values of `cuda.h`.
#[derive(Clone, Copy)]
enum Attribute {
    MultiprocessorCount = 16,
    MemoryClockRate = 36,
    GlobalMemoryBusWidth = 37,
    MaxThreadsPerMultiprocessor = 39,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerMultiprocessor = 81,
    VirtualMemoryManagementSupported = 102,
    HandleTypePosixFileDescriptorSupported = 103,
}

struct Driver(Library);

/// Calls a driver function, given each argument with its type, and returns its failure. With `status`,
/// it gives that instead.
macro_rules! call {
    ($driver:expr, status $name:literal $(, $argument:expr => $type:ty)*) => {
        $driver.0
            .get::<unsafe extern "C" fn($($type),*) -> c_int>($name)
            .map_err(|_| format!("it has no {}; it is older than CUDA 11.4", $name))?($($argument),*)
    };
    ($driver:expr, $name:literal $($arguments:tt)*) => {
        $driver.check($name, call!($driver, status $name $($arguments)*))?
    };
}

pub(super) fn platform(library: &Path) -> Result<Platform, String> {
    // SAFETY: NVIDIA's driver library is safe to load at any time.
    let loaded = unsafe { search::load(library) };
    let driver = Driver(loaded.map_err(|why| format!("cannot load it: {why}"))?);
    let devices = driver.devices()?;

    let mut platform = Platform::default();
    platform.gpus =
        devices.iter().map(|&device| driver.describe(device)).collect::<Result<_, _>>()?;
    // SAFETY: the symbol is only looked up, never used.
    if unsafe { driver.0.get::<*const ()>("cuGraphLaunch") }.is_ok() {
        platform.driver_features.insert(Feature::Graphs);
    }
    let can_share = |&device: &c_int| {
        let has = |attribute| driver.attribute(device, attribute) == Ok(1);
        has(Attribute::VirtualMemoryManagementSupported)
            && has(Attribute::HandleTypePosixFileDescriptorSupported)
    };
    if devices.iter().all(can_share) {
        platform.driver_features.insert(Feature::SymmetricMemory);
    }
    Ok(if devices.is_empty() { Platform::default() } else { platform })
}

impl Driver {
    fn devices(&self) -> Result<Vec<c_int>, String> {
        // SAFETY: the prototypes are those of `cuda.h`, and the pointers are to live integers.
        unsafe {
            match call!(self, status "cuInit", 0 => c_uint) {
                NO_DEVICE => return Ok(Vec::new()),
                status => self.check("cuInit", status)?,
            }
            let (mut count, mut device, mut devices) = (0, 0, Vec::new());
            call!(self, "cuDeviceGetCount", &mut count => *mut c_int);
            for ordinal in 0..count {
                call!(self, "cuDeviceGet", &mut device => *mut c_int, ordinal => c_int);
                devices.push(device);
            }
            Ok(devices)
        }
    }

    fn describe(&self, device: c_int) -> Result<Gpu, String> {
        let (mut name, mut bus_id, mut uuid, mut memory) = ([0_u8; 256], [0_u8; 32], [0_u8; 16], 0);
        // SAFETY: the prototypes are those of `cuda.h`, and each buffer has the length that is
        // passed, or the 16 bytes of a `CUuuid`.
        unsafe {
            call!(self, "cuDeviceGetName",
                name.as_mut_ptr() => *mut u8, name.len() as c_int => c_int, device => c_int);
            call!(self, "cuDeviceGetPCIBusId",
                bus_id.as_mut_ptr() => *mut u8, bus_id.len() as c_int => c_int, device => c_int);
            call!(self, "cuDeviceGetUuid_v2", uuid.as_mut_ptr() => *mut u8, device => c_int);
            call!(self, "cuDeviceTotalMem_v2", &mut memory => *mut usize, device => c_int);
        }

        let attribute = |attribute| self.attribute(device, attribute);
        let count = |which| attribute(which).ok().map(|value| value as usize);
        let arch = Arch::nvidia(
            attribute(Attribute::ComputeCapabilityMajor)?,
            attribute(Attribute::ComputeCapabilityMinor)?,
        );
        let mut gpu = Gpu::new(text(&name), arch, memory as u64);
        gpu.sm_count = count(Attribute::MultiprocessorCount);
        gpu.threads_per_sm = count(Attribute::MaxThreadsPerMultiprocessor);
        gpu.shared_memory_per_sm = count(Attribute::MaxSharedMemoryPerMultiprocessor);
        gpu.memory_bandwidth = count(Attribute::MemoryClockRate)
            .zip(count(Attribute::GlobalMemoryBusWidth))
            .and_then(|(khz, bits)| nvidia::bandwidth(khz as u64, bits as u64));
        gpu.pci_address = nvidia::pci_address(&text(&bus_id));
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        gpu.uuid = Some(format!("GPU-{}", groups.join("-")));
        Ok(gpu)
    }

    fn attribute(&self, device: c_int, attribute: Attribute) -> Result<u32, String> {
        let mut value: c_int = 0;
        // SAFETY: the prototype is that of `cuda.h`, and the pointer is to a live integer.
        unsafe {
            call!(self, "cuDeviceGetAttribute",
                &mut value => *mut c_int, attribute as c_int => c_int, device => c_int)
        };
        Ok(value.unsigned_abs())
    }

    fn check(&self, call: &str, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let mut message: *const c_char = std::ptr::null();
        // SAFETY: the prototype is that of `cuda.h`. It gives a static C string, or null.
        let message = unsafe {
            call!(self, status "cuGetErrorString", code => c_int, &mut message => *mut *const c_char);
            if message.is_null() { c"unknown error" } else { CStr::from_ptr(message) }
        };
        Err(format!("{call} gave error {code}, {}", message.to_string_lossy()))
    }
}

fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
