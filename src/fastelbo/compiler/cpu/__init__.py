"""The CPU back end: source generation, vector functions and machine code."""
