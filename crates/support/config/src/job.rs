//! The settings of jobs: commands that run on a schedule, each in a fresh instance of an app.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::app::App;
use crate::error::Invalid;
use crate::spec::JobSpec;
use crate::workload::check_command;
use crate::{names, units};

const DAY: u64 = 86_400;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub app: String,
    /// The user with whose rights the command runs.
    pub user: String,
    pub command: Vec<String>,
    pub every: Duration,
    /// The time of day in UTC from which `every` counts. Without it, it counts from the last run.
    pub at: Option<Duration>,
    pub timeout: Option<Duration>,
    /// Whether the command gets the user's persistent home.
    pub home: bool,
}

impl Job {
    pub(crate) fn new(
        name: &str,
        spec: JobSpec,
        apps: &BTreeMap<String, App>,
    ) -> Result<Job, Invalid> {
        names::plain(name)?;
        let app = spec
            .app
            .ok_or_else(|| Invalid::missing("app", "name the app in whose sandbox it runs"))?;
        let found = names::declared("app", "app", &app, apps)?;
        if found.workload.server().is_none() {
            return Err(Invalid::new(
                "app",
                format!("app {app:?} has no sandbox to run a command in"),
            )
            .help("name an app with a `command` or an `image`"));
        }
        if spec.home && !found.keeps_home() {
            return Err(Invalid::new("home", format!("app {app:?} keeps no homes"))
                .help("remove it, or give the app `home = true`"));
        }
        let user = spec
            .user
            .ok_or_else(|| Invalid::missing("user", "name the user with whose rights it runs"))?;
        let command = spec.command.ok_or_else(|| {
            Invalid::missing(
                "command",
                "write a list of words: command = [\"program\", \"argument\"]",
            )
        })?;
        check_command(&command)?;
        let every = spec
            .every
            .ok_or_else(|| Invalid::missing("every", "say how often it runs, as in \"1d\""))?;
        let every = units::duration("every", Some(&every), 0)?;
        let at = spec.at.as_deref().map(time_of_day).transpose()?;
        let day = Duration::from_secs(DAY).as_millis();
        if at.is_some()
            && !every.as_millis().is_multiple_of(day)
            && !day.is_multiple_of(every.as_millis())
        {
            return Err(Invalid::new(
                "at",
                "with this `every`, the job would not keep to a time of day",
            )
            .help("give `every` whole days, or an even part of a day"));
        }
        let timeout =
            spec.timeout.map(|text| units::duration("timeout", Some(&text), 0)).transpose()?;
        if timeout.is_some_and(|timeout| timeout > found.lifetimes.max_age) {
            return Err(Invalid::new(
                "timeout",
                format!("the `max_age` of app {app:?} would end the job before then"),
            )
            .help("raise that, or lower this"));
        }
        Ok(Job { app, user, command, every, at, timeout, home: spec.home })
    }

    /// When the job is due if its period began at `start`. Both are in milliseconds since 1970.
    pub fn due_after(&self, start: i64) -> i64 {
        let every = self.every.as_millis() as i64;
        let Some(at) = self.at else { return start + every };
        // The last time that the clock showed `at`, or an even part of a day after it.
        let step = every.min(DAY as i64 * 1000);
        start - (start - at.as_millis() as i64).rem_euclid(step) + every
    }
}

fn time_of_day(text: &str) -> Result<Duration, Invalid> {
    let number = |text: &str, limit| text.parse::<u64>().ok().filter(|number| *number < limit);
    let minutes = text
        .trim()
        .split_once(':')
        .and_then(|(hours, minutes)| Some(number(hours, 24)? * 60 + number(minutes, 60)?));
    minutes.map(|minutes| Duration::from_secs(minutes * 60)).ok_or_else(|| {
        Invalid::new("at", format!("{text:?} is not a time of day"))
            .help("write hours and minutes in UTC, as in \"02:30\"")
    })
}
