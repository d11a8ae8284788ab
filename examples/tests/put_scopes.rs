mod common;

use common::*;

#[test]
fn both_kinds_of_put_arrive_at_each_scope() {
    if compiler::is_missing() {
        return;
    }
    passes_on_both_engines(|pe| super::compare(pe, &args("--sizes 1,70 --puts 2 --rounds 1")));
}
