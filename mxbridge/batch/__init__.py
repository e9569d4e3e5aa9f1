"""One batch: its record, its arrays and their types, and its way to the devices."""
