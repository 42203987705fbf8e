"""The host's side: its arrays, threads, limits and forks."""
