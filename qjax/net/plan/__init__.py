"""All that is decided before there is data: types, conversions and shared ranges."""
