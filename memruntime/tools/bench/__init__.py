"""The rows of `memruntime bench`, and the harness that times, checks and reports them."""
