//! Lets a binding attend to its language's signals on a thread that runs a stream's work.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

const NAP: Duration = Duration::from_millis(1);

type Hook = Box<dyn FnMut() -> ControlFlow<()>>;

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
}

/// Runs `body`. While that waits for a stream on the CPU, or inside a GPU vendor's library, this thread calls
/// `hook` every few milliseconds.
///
/// The hook ends the first kind of wait by failing the world, and the second by a `Break`. The thread may be in
/// the middle of the stream's work, so the hook must not wait for that.
pub fn with_wait_hook<T>(
    hook: impl FnMut() -> ControlFlow<()> + 'static,
    body: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Hook>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOOK.set(self.0.take());
        }
    }
    let _outer = Restore(HOOK.replace(Some(Box::new(hook))));
    body()
}

/// Calls this thread's hook, if it has one, and says whether that wants to stop waiting.
pub fn call() -> bool {
    with_hook(|hook| hook().is_break()) == Some(true)
}

/// Parks briefly and calls the hook. It is false for a thread that has none, and so may block.
pub(crate) fn nap() -> bool {
    let after_nap = |hook: &mut Hook| {
        thread::park_timeout(NAP);
        hook()
    };
    with_hook(after_nap).is_some()
}

/// It is taken out meanwhile, so that its own waits do not call it.
fn with_hook<T>(call: impl FnOnce(&mut Hook) -> T) -> Option<T> {
    // A handle that a thread-local owns can wait as the thread ends.
    let mut hook = HOOK.try_with(Cell::take).ok()??;
    let outcome = call(&mut hook);
    HOOK.set(Some(hook));
    Some(outcome)
}
