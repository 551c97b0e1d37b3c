//! Sessions, communicators and tagged messages for parallel jobs.
