"""What every other part uses: devices, block layouts, checked settings and deferred signals."""
