//! Each operation has a span.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use anyshmem::{Cmp, ReduceOp, SignalOp};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::process::alone;
use crate::run;

/// Keeps each span's target and fields as a line.
struct Spans(Arc<Mutex<Vec<String>>>);

impl Subscriber for Spans {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes) -> Id {
        let mut line = span.metadata().target().to_owned();
        span.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        self.0.lock().unwrap().push(line);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_span_names_the_operation_the_pe_and_the_callers_line() {
    alone("tracing::a_span_names_the_operation_the_pe_and_the_callers_line", || {
        let spans = Arc::default();
        tracing::subscriber::set_global_default(Spans(Arc::clone(&spans))).unwrap();
        let expected = run(2, |pe| {
            let mut expected = Vec::new();
            macro_rules! traced {
                ($op:literal, $call:expr) => {{
                    expected.push(format!(
                        "anyshmem op={:?} pe={} at={}:{}:",
                        $op,
                        pe.rank(),
                        file!(),
                        line!()
                    ));
                    $call?
                }};
            }
            let (stream, world, peer, add) =
                (pe.stream()?, pe.world(), 1 - pe.rank(), SignalOp::Add(1));
            let src = traced!("alloc", pe.alloc::<u32>(2));
            let dst = traced!("alloc", pe.alloc::<u32>(2));
            let signal = traced!("alloc", pe.signal());
            traced!("write", pe.write(&src, &[1, 2]));
            traced!("read", pe.to_vec(&src));
            traced!("barrier", pe.barrier(world));
            traced!("put_signal", stream.put_signal(&dst, &src, &signal, add, peer));
            traced!("wait", stream.wait_until(&signal, Cmp::Ge(1)));
            traced!("get", stream.get(&dst, &src, peer));
            traced!("put", stream.put(&dst, &src, pe.rank()));
            traced!("barrier", stream.barrier(world));
            traced!("all_reduce", stream.all_reduce(world, &dst, &src, ReduceOp::Sum));
            traced!("all_to_all", stream.all_to_all(world, &dst, &src));
            traced!("fill", stream.fill(&dst, 0));
            let event = traced!("event", stream.record());
            traced!("synchronize", event.synchronize());
            traced!("alloc", pe.alloc_local::<u32>(2));
            traced!("synchronize", stream.synchronize());
            traced!("wait", pe.fetch_signal(&signal));
            let (row, _) = traced!("split", pe.split_2d(world, 2));
            traced!("destroy", pe.destroy(row));
            traced!("free", pe.free(src));
            Ok(expected)
        });
        let spans: Vec<String> = spans.lock().unwrap().clone();
        for (rank, expected) in expected.iter().enumerate() {
            let found: Vec<_> =
                spans.iter().filter(|it| it.contains(&format!("pe={rank}"))).collect();
            let (finish, found) = found.split_last().unwrap();
            let fits = found.iter().zip(expected).all(|(found, start)| found.starts_with(start));
            assert!(fits && found.len() == expected.len(), "{found:#?}\n{expected:#?}");
            assert!(finish.contains("finish"), "{finish}");
        }
    });
}
