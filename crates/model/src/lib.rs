//! Model families and their one forward pass.
