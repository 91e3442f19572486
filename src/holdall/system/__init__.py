"""What the operating system gives this process: memory, cores, forks and MPI ranks."""
