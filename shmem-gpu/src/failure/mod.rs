//! How a PE learns that the world has failed, tells the others, and says what happened.

mod health;
mod last_calls;
mod page;
mod watchdog;

pub(crate) use health::Health;
pub(crate) use page::FirstFailure;
pub(crate) use watchdog::await_device;
