//! The `allocnet` executable.

fn main() -> std::process::ExitCode {
    allocnet::run()
}
