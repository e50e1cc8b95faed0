//! The smallest network plugin that carries data.
