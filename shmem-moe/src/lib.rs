//! Dispatch and combine for mixtures of experts, on any backend that runs kernels.
//!
//! The experts of a layer are spread over a team. A *dispatch* sends each token to the members that have its
//! experts, and a *combine* sums their answers where the token came from. Shapes are fixed and the host learns
//! no count, so both can be captured. The `anyshmem` crate has this one as `anyshmem::moe`, and its manual has
//! a guide.
//!
//! On the mock, this example needs a C++ compiler.
//!
//! ```no_run
//! use anyshmem::moe::{Config, Exchange, Payload};
//!
//! anyshmem::mock::run(2, |pe| {
//!     let config = Config { experts: 4, top_k: 2, max_tokens: 8, token_bytes: 12 };
//!     let (mut exchange, stream) = (Exchange::new(pe, pe.world(), config)?, pe.stream()?);
//!     // The first token has both experts on PE 0, and the second has one on each PE.
//!     let ids = pe.alloc_from(&[0, 1, 1, 3])?;
//!     let (tokens, out) = (pe.alloc_from(&[1.0_f32, 2., 3., 4., 5., 6.])?, pe.alloc(6)?);
//!
//!     exchange.dispatch(&stream, &ids, &[Payload::new(&tokens, 3)])?;
//!     let answers = exchange.received::<f32>(0)?; // real experts would run here
//!     exchange.combine(&stream, &out, &answers)?;
//!     stream.synchronize()?;
//!     assert_eq!(pe.to_vec(&out)?, [1., 2., 3., 8., 10., 12.]);
//!     Ok(())
//! });
//! ```

mod combine;
mod config;
mod dispatch;
mod error;
mod exchange;
mod groups;
mod kernels;
#[cfg(test)]
mod tests;

pub use config::Config;
pub use dispatch::Payload;
pub use error::Refusal;
pub use exchange::Exchange;
pub use groups::Groups;
pub use kernels::Answer;
#[doc(hidden)]
pub use kernels::Source;
