//! `builtin:clinic-squad`: the result of the release `squad_load`.

#![no_std]
#![no_main]

mod page;

use page::{page, read_all, refusal, table};
use ppce_guest::{Error, Folder, Response, format, serve};

fn handle() -> Result<Response, Error> {
    let mut reports = read_all(&Folder::new("reports"))?;
    reports.retain(|(name, _)| name == "squad_load");
    let Some(mean) = reports.first().and_then(|(_, report)| report["value"].as_f64()) else {
        return Ok(page("Nothing has been released yet", "").with_status(404));
    };
    let content = format!(
        "<p>Over the players who consented, with noise.</p>{}",
        table("release", &reports, &["aggregate", "field", "epsilon"])
    );
    Ok(page(&format!("The mean load is about {}", mean as u32), &content))
}

serve!(|_| handle().unwrap_or_else(refusal));
