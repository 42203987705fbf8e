"""Who holds which bytes, and which copy of them is current."""
