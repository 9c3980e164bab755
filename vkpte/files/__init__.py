"""The files that commands read and write: arrays, weights, and safe replacement of outputs."""
