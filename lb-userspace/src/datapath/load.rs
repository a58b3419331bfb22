//! Loading the embedded BPF object onto the pinned maps.

use std::{env::consts::ARCH, os::fd::AsFd, sync::Arc, thread};

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader, maps::Map as AyaMap, programs::SchedClassifier};
use aya_log::EbpfLogger;
use lb_common::maps;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tracing::debug;

use super::{
    Control, Maps, Pins, RawMap, Sizes,
    program::{NEEDS, OBJECT, Program},
    provide::{self, Outgrown},
};

const CONTROL: &str = "vip_control";

/// How to load the object.
#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    /// Where the maps are, or are to be. Without pins they are new, and vanish with the [`Datapath`].
    pub pins: Option<&'a Pins>,
    /// The least that the maps must hold.
    pub sizes: Sizes,
    /// Whether the programs log through aya-log.
    pub debug: bool,
    /// The tc programs to verify at once, side by side. Others are left to whoever needs them.
    pub programs: &'a [&'static str],
}

/// The object with its maps. Nothing is attached, and dropping it detaches nothing.
pub struct Datapath {
    /// The programs, and the maps that are private to them.
    pub ebpf: Ebpf,
    /// The other maps.
    pub maps: Maps,
    /// The control program.
    pub control: Arc<Control>,
    outgrown: Outgrown,
    log: Option<Box<dyn FnMut() + Send>>,
}

impl Datapath {
    /// Loads the object, and pins its control program.
    ///
    /// A pinned map that is too small is replaced by a larger copy, while earlier programs go on with the
    /// original. The flow table cannot be copied, so it gains a [successor](Maps::next_flows) instead.
    pub fn load(options: &Options<'_>) -> Result<Self> {
        let mut loader = loader_without_kernel_btf();
        // Statistics would follow, and hide, the reason for a refusal.
        loader.verifier_log_level(aya::VerifierLogLevel::DEBUG);
        let mut outgrown = Outgrown::default();
        let mut pinned = None;
        if let Some(pins) = options.pins {
            outgrown = provide::all(pins, &options.sizes)?;
            for (name, _) in pinned.insert(Maps::open(pins)?).all() {
                loader.map_pin_path(name, pins.map(name));
            }
        }
        for name in Maps::NAMES.into_iter().chain([maps::LOCATIONS, maps::STATUSES]) {
            options.sizes.of(name).map(|size| loader.map_max_entries(name, size));
        }
        let migrating = u8::from(pinned.as_ref().is_some_and(|maps| maps.next_flows.is_some()));
        let short_flows = u8::from(pinned.as_ref().is_some_and(Maps::has_short_flows));
        let debug = u8::from(options.debug);
        loader.override_global(maps::MIGRATING, &migrating, true);
        loader.override_global(maps::SHORT_FLOWS, &short_flows, true);
        loader.override_global(maps::DEBUG, &debug, true);
        let mut ebpf =
            loader.load(OBJECT).with_context(|| format!("cannot load the BPF object ({NEEDS})"))?;
        let maps = pinned.map_or_else(|| private_maps(&ebpf), Ok)?;

        verify_side_by_side(&mut ebpf, options.programs);
        for name in options.programs {
            Program::load(&mut ebpf, name)?;
        }
        let control = Program::load(&mut ebpf, CONTROL)?.fd().try_clone_to_owned()?;
        if let Some(pins) = options.pins {
            pins.replace(&pins.control(), &control).context("cannot pin the control program")?;
        }
        let log = options.debug.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;
        let log = log.map(|mut log| Box::new(move || log.flush()) as _);
        Ok(Self { ebpf, maps, control: Control::new(control).into(), outgrown, log })
    }

    /// Passes on what the programs have logged since the last call.
    pub fn flush_log(&mut self) {
        self.log.iter_mut().for_each(|flush| flush());
    }

    /// Carries over what earlier programs wrote to maps that had been copied. Call it once they are detached.
    pub fn catch_up(&mut self) -> Result<()> {
        std::mem::take(&mut self.outgrown).catch_up(&self.maps).context("cannot finish enlarging the maps")
    }
}

/// The programs read no kernel structure. aya before 0.15 parses the kernel's BTF all the same, in some 20 MiB,
/// unless it cannot open the file. So the loader is made on a thread that may open none.
fn loader_without_kernel_btf<'a>() -> EbpfLoader<'a> {
    let make = || {
        if let Err(error) = forbid_opening_files() {
            debug!("cannot skip loading the kernel's BTF, which is not needed: {error}");
        }
        EbpfLoader::new()
    };
    let mut loader = thread::scope(|scope| scope.spawn(make).join()).expect("making a loader does not panic");
    loader.btf(None);
    loader
}

/// Affects only the calling thread.
fn forbid_opening_files() -> Result<()> {
    let (calls, refusal) = ([(libc::SYS_openat, Vec::new())], SeccompAction::Errno(libc::ENOENT as u32));
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, refusal, ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// The verifier takes most of the time to start. A program that it refuses stays unloaded.
fn verify_side_by_side(ebpf: &mut Ebpf, names: &[&str]) {
    thread::scope(|scope| {
        for (_, program) in ebpf.programs_mut().filter(|(name, _)| *name == CONTROL || names.contains(name)) {
            if let Ok(program) = <&mut SchedClassifier>::try_from(program) {
                scope.spawn(|| program.load().is_ok());
            }
        }
    });
}

fn private_maps(ebpf: &Ebpf) -> Result<Maps> {
    Maps::gather(|name| match ebpf.map(name) {
        _ if name == maps::NEXT_FLOWS => Ok(None),
        Some(
            AyaMap::Array(map)
            | AyaMap::PerCpuArray(map)
            | AyaMap::HashMap(map)
            | AyaMap::LruHashMap(map)
            | AyaMap::LpmTrie(map)
            | AyaMap::RingBuf(map),
        ) => RawMap::from_fd(map.fd().as_fd().try_clone_to_owned()?).map(Some),
        _ => provide::own_shape(name).map(|shape| RawMap::create(name, shape)).transpose(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_confined_thread_cannot_open_files() {
        let opens = || std::fs::File::open("/dev/null").is_ok();
        let confined = thread::spawn(move || forbid_opening_files().map(|()| opens()));
        assert_eq!([confined.join().unwrap().unwrap(), opens()], [false, true]);
    }
}
