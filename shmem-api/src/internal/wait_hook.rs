//! Lets a binding attend to its language's signals on a thread that runs a stream's work.

use std::cell::Cell;
use std::thread;
use std::time::Duration;

const NAP: Duration = Duration::from_millis(1);

type Hook = Box<dyn FnMut()>;

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
}

/// Runs `body`. While that waits for a stream on the CPU, this thread calls `hook` every few milliseconds.
///
/// The hook can end the wait by failing the world. The thread may be in the middle of the stream's work,
/// so the hook must not wait for that.
pub fn with_wait_hook<T>(hook: impl FnMut() + 'static, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Hook>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOOK.set(self.0.take());
        }
    }
    let _outer = Restore(HOOK.replace(Some(Box::new(hook))));
    body()
}

/// Calls this thread's hook, if it has one.
pub(crate) fn call() {
    with_hook(|hook| hook());
}

/// Parks briefly and calls the hook. It is false for a thread that has none, and so may block.
pub(crate) fn nap() -> bool {
    with_hook(|hook| {
        thread::park_timeout(NAP);
        hook();
    })
}

/// It is taken out meanwhile, so that its own waits do not call it.
fn with_hook(call: impl FnOnce(&mut Hook)) -> bool {
    // A handle that a thread-local owns can wait as the thread ends.
    let Ok(Some(mut hook)) = HOOK.try_with(Cell::take) else { return false };
    call(&mut hook);
    HOOK.set(Some(hook));
    true
}
