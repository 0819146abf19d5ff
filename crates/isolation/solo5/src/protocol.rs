//! The message that tells a tender to boot an image.

use privsep::Limits;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::manifest::DeviceProperties;

/// The message carries the image's memory file, then /dev/kvm for an hvt image, and then a
/// descriptor for each device.
#[derive(Serialize, Deserialize)]
pub(crate) struct BootRequest {
    pub layout: Layout,
    pub memory: u64,
    pub is_rewindable: bool,
    pub limits: Limits,
    pub command_line: String,
    pub devices: Vec<(String, DeviceProperties)>,
}
