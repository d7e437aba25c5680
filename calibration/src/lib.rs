//! The built-in calibration and evaluation text of latentq.
