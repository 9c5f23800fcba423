fn main() -> std::process::ExitCode {
    walback::main()
}
