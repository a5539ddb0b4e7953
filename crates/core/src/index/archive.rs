//! The handle to an open archive, which the parts of a process share.

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::kafka::Uuid;

use super::{
    ArchiveSetup, ChangeNotifier, Index, LiveSetup, StoredObjects, Stores, WriterAdmission,
    key_check::check_key_against_segments,
};

/// An open archive, made up of its setup, its stores, the objects in them, and the checks on writers.
pub struct Archive {
    /// The stores, keys and topic policies that are currently configured.
    pub setup: Arc<LiveSetup>,
    /// The stores, with the checks that they belong to this archive.
    pub stores: Arc<Stores>,
    /// Uncached access to the objects of segments and partitions.
    pub objects: StoredObjects,
    /// The checks that a process must pass before it writes.
    pub admission: WriterAdmission,
    /// The notifications through which processes tell each other which partitions have changed.
    pub notifications: Arc<ChangeNotifier>,
}

impl Archive {
    /// Creates the handle without contacting any store.
    ///
    /// `expected_id` is the id of the archive that this process served before, if that is known. A store with another
    /// archive's marker is then refused.
    pub fn new(setup: ArchiveSetup, expected_id: Option<Uuid>) -> Self {
        let setup = Arc::new(LiveSetup::new(setup));
        let stores = Arc::new(Stores::new(setup.clone(), expected_id));
        let objects = StoredObjects::new(setup.clone(), stores.clone());
        let admission = WriterAdmission::new(setup.clone(), stores.clone());
        let notifications = ChangeNotifier::new(stores.clone());
        Self { setup, stores, objects, admission, notifications }
    }

    /// Checks that the named key is the same key that encrypted earlier segments under that name.
    ///
    /// This must succeed before a data key is wrapped with the key. The first use of a key records its fingerprint.
    pub async fn admit_key(self: &Arc<Self>, setup: &ArchiveSetup, name: &str) -> Result<()> {
        let index = Index::new(self.clone());
        self.admission.admit_key(setup, name, check_key_against_segments(&index, setup, name)).await
    }
}
