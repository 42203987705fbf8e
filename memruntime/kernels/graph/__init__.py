"""Graphs: instructions over ids, compiled once and run often."""
