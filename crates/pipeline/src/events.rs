//! What a job tells its caller while it runs.

/// One thing that happened.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A phase began, which ends the one before.
    Started {
        /// What it does.
        phase: &'static str,
        /// How many steps it has.
        steps: usize,
    },
    /// Steps of the current phase are done.
    Advanced(usize),
    /// Something that the user should know.
    Note(String),
}

/// Who hears of events.
#[derive(Clone, Copy)]
pub struct Events<'a>(pub &'a (dyn Fn(Event) + Sync));

impl Events<'_> {
    /// Nobody.
    pub const SILENT: Events<'static> = Events(&|_| ());

    pub(crate) fn start(self, phase: &'static str, steps: usize) {
        self.0(Event::Started { phase, steps });
    }

    pub(crate) fn advance(self, steps: usize) {
        self.0(Event::Advanced(steps));
    }

    /// Tells what the device's kernels took, if it was measuring them.
    pub fn report_timings(self, device: &latentq_compute::Device) {
        let mut timings = device.timings();
        timings.sort_by_key(|(.., time)| std::cmp::Reverse(*time));
        timings.into_iter().for_each(|(name, calls, time)| {
            self.note(format!("{:9.1} ms {calls:7} calls  {name}", time.as_secs_f64() * 1e3))
        });
    }

    pub(crate) fn note(self, message: impl Into<String>) {
        self.0(Event::Note(message.into()));
    }
}
