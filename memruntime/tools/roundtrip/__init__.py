"""`memruntime roundtrip`: checks that a device keeps every bit."""
