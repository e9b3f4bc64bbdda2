//! The `allocnet` executable.

fn main() {}
