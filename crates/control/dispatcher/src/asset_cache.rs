//! The bounded cache of one app version's responses under `static`.

use std::sync::Arc;

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};
use runtime::Asset;
use serde::{Deserialize, Serialize};
use telemetry::InstanceId;

const CAPACITY: u64 = 64 << 20;
/// About what an entry takes besides its path, headers and body.
const ENTRY_SIZE: usize = 512;

/// All that the instance learns of the request.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AssetKey {
    /// The path as the app receives it, without the query.
    pub path: String,
    pub accepts_gzip: bool,
}

#[derive(Serialize, Deserialize)]
pub struct CachedAsset {
    pub asset: Asset,
    /// The instance that it was fetched from.
    pub instance: InstanceId,
}

/// An entry without an asset says that the path is served by each user's own instance.
pub(crate) type AssetCache = Cache<AssetKey, Option<Arc<CachedAsset>>, Size>;

#[derive(Clone)]
pub(crate) struct Size;

impl Weighter<AssetKey, Option<Arc<CachedAsset>>> for Size {
    fn weight(&self, key: &AssetKey, cached: &Option<Arc<CachedAsset>>) -> u64 {
        let size = cached.as_ref().map_or(0, |cached| {
            let Asset { headers, body } = &cached.asset;
            headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() + body.len()
        });
        (ENTRY_SIZE + key.path.len() + size) as u64
    }
}

pub(crate) fn new_cache() -> AssetCache {
    // Each shard has its own share of the capacity, and the largest asset must fit in one.
    let mut options = OptionsBuilder::new();
    options.shards(1).weight_capacity(CAPACITY).estimated_items_capacity(1000);
    let options = options.build().expect("all required options are set");
    Cache::with_options(options, Size, Default::default(), DefaultLifecycle::default())
}
