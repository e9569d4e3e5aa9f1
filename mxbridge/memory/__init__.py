"""What a job needs of a device, and how many rows at a time stay within a limit."""
