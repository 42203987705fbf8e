"""Recording the commands of a function once, planning their memory, and replaying them."""
