//! Block-scaled number formats: rounding, packing and decoding.
