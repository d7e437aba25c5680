//! Files made to do harm, or badly damaged.
