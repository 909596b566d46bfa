"""Options, the memory budget, devices, signals, messages, and the types that layers share."""
