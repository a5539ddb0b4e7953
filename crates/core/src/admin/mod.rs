//! The operations behind the operator's commands. Both the command line and the `Admin` gRPC service call them.

mod flush_job;
mod forget;
mod operator;

pub use self::{
    flush_job::flush_job_status,
    forget::forget_process,
    operator::{Operator, known_topics},
};
