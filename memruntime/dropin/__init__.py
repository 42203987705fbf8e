"""`install()`: our pool and transfers under pyopencl programs that know nothing of us."""
