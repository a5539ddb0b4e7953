//! x

use std::sync::Arc;

use coldlog_common::error::Result;
use coldlog_format::kafka::Uuid;

use super::{Index, LiveSetup, Setup, StoredObjects, Stores, WriterAdmission, key_check::check_key_against_segments};

pub struct Archive {
    pub setup: Arc<LiveSetup>,
    pub stores: Arc<Stores>,
    pub objects: StoredObjects,
    pub admission: WriterAdmission,
}

impl Archive {
    pub fn new(setup: Setup, expected_id: Option<Uuid>) -> Self {
        let setup = Arc::new(LiveSetup::new(setup));
        let stores = Arc::new(Stores::new(setup.clone(), expected_id));
        let objects = StoredObjects::new(setup.clone(), stores.clone());
        let admission = WriterAdmission::new(setup.clone(), stores.clone());
        Self { setup, stores, objects, admission }
    }

    pub async fn admit_key(self: &Arc<Self>, setup: &Setup, name: &str) -> Result<()> {
        let index = Index::new(self.clone());
        self.admission.admit_key(setup, name, check_key_against_segments(&index, setup, name)).await
    }
}
