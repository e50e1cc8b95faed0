//! The rule for a tuner's edits.

use oxccl_abi::Cost;

/// Checks that a tuner which was given the table `before` has changed only its seconds, and to valid
/// values.
pub fn check_cost_edits(before: &[Cost<'_>], after: &[Cost<'_>]) -> Result<(), String> {
    before.iter().zip(after).try_for_each(|(old, new)| {
        if new.seconds.is_nan() || new.seconds < 0.0 {
            Err(format!("it gave {} a cost of {}", new.algorithm(), new.seconds))
        } else if Cost::new(old.algorithm(), old.protocol(), old.chunk_bytes(), new.seconds) != *new
        {
            Err("it moved or replaced a row of the table; change only `seconds`".into())
        } else {
            Ok(())
        }
    })
}
