//! Keeps a statically linked glibc from loading the host's shared libraries. They belong to another C library, and would
//! crash the process.

#![allow(unsafe_code, reason = "glibc has only a C interface for this")]

use std::ffi::{c_char, c_int, c_void};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Ignores the host's `nsswitch.conf`, whose other services are shared libraries. Call it before any thread starts.
pub fn use_builtin_name_services() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        // SAFETY: both arguments are C strings, and no other thread is looking up a name.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// Replaces glibc's function, so that the HDFS client reports the Kerberos library as missing.
#[unsafe(no_mangle)]
extern "C" fn dlopen(_file: *const c_char, _flags: c_int) -> *mut c_void {
    std::ptr::null_mut()
}
