"""From one attention call to kernel calls: entry -> geometry -> route -> schedule -> engine."""
