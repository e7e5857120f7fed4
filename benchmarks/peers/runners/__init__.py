"""One module per contender. Each is a program that executes the Job in its first argument."""
