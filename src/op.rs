//! The usual operations for reductions. Any associative closure serves as well.

use std::ops::{Add, Mul};

/// `a + b`.
pub fn sum<T: Add<Output = T>>(a: T, b: T) -> T {
    a + b
}

/// `a * b`.
pub fn product<T: Mul<Output = T>>(a: T, b: T) -> T {
    a * b
}

/// The smaller value. One that has no order, such as NaN, wins, so that it is not hidden.
pub fn min<T: PartialOrd>(a: T, b: T) -> T {
    if b < a || is_unordered(&b) { b } else { a }
}

/// The larger value. One that has no order, such as NaN, wins, so that it is not hidden.
pub fn max<T: PartialOrd>(a: T, b: T) -> T {
    if b > a || is_unordered(&b) { b } else { a }
}

fn is_unordered<T: PartialOrd>(value: &T) -> bool {
    value.partial_cmp(value).is_none()
}
