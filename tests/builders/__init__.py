"""Data that several test files build, edit or damage. No test file imports another."""
