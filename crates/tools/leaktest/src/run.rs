//! Runs a leak test from start to end.

use std::collections::BTreeSet;

use config::AppSpec;
use errors::Error;
use policy::Per;
use test_server::{AppUnderTest, Launch, RequestTemplate, watch_interrupts};

use crate::findings::{LeakFindings, Searches};
use crate::random;
use crate::report::Report;
use crate::session::{Round, Session, SessionPair};
use crate::tables::Policies;
use crate::target::Target;
use crate::users::TestUsers;

/// Tests an app with the given requests. A termination signal ends the test with an error.
pub async fn run(
    tested: &AppUnderTest,
    requests: &[RequestTemplate],
    launch: Launch,
) -> Result<Report, Error> {
    let users = TestUsers::new()?;
    // An instance of a class has no rows of its own, so an app with a database is compared with itself
    // without the policies.
    let shared_per = if tested.app.policy.databases.is_empty() { Per::Class } else { Per::User };
    let shared_spec =
        AppSpec { clone: None, spares: None, max_spares: None, ..tested.spec_with_per(shared_per) };
    // Replicas are left out, because they could keep the two users apart by chance.
    let configured_spec = if tested.app.policy.per == Per::Class {
        tested.spec_with_per(Per::Class)
    } else {
        tested.unrestricted_spec()
    };
    let interrupted = watch_interrupts()?;
    let configured = Target::start(
        tested,
        configured_spec,
        requests,
        &users,
        launch.clone(),
        Policies::AsConfigured,
    )
    .await?;
    let shared =
        match Target::start(tested, shared_spec, requests, &users, launch, Policies::None).await {
            Ok(shared) => shared,
            Err(error) => return configured.close().await.and(Err(error)),
        };
    let report = tokio::select! {
        report = test_both(tested, requests, &users, &configured, &shared) => report,
        error = interrupted => Err(error),
    };
    let closed = tokio::join!(configured.close(), shared.close());
    closed.0.and(closed.1).and(report)
}

async fn test_both(
    tested: &AppUnderTest,
    requests: &[RequestTemplate],
    users: &TestUsers,
    configured: &Target<'_>,
    shared: &Target<'_>,
) -> Result<Report, Error> {
    let new_sessions =
        || SessionPair { first: Session::new(&users.first), second: Session::new(&users.second) };
    let mut on_configured = new_sessions();
    let mut on_shared = new_sessions();
    // The shared instance has its turns in the middle. A timestamp that is the same for both users on the
    // configured server is then the same on the shared one too, and is not taken for a random value.
    send_two_rounds(configured, &mut on_configured.first).await?;
    send_two_rounds(shared, &mut on_shared.first).await?;
    send_two_rounds(shared, &mut on_shared.second).await?;
    send_two_rounds(configured, &mut on_configured.second).await?;
    let random = random::compare(requests, &on_configured, &on_shared);

    let mut problems = BTreeSet::new();
    let rewind = configured.finish_rewinds(&mut problems).await;
    let mut configured_findings =
        look_for_leaks(configured, requests, users, on_configured).await?;
    configured_findings.problems.extend(problems);
    // Both users' instances reach the same services, which may keep anything and give it to anybody.
    configured_findings.services = configured.services();
    let shared_findings = look_for_leaks(shared, requests, users, on_shared).await?;
    // Without the policies the planted rows must be within reach, or the search shows nothing.
    if shared_findings.tables > 0 && shared_findings.in_tables.is_empty() {
        configured_findings.problems.insert("no table has taken a row with the marker".to_owned());
    }
    Ok(Report::new(&tested.app, requests, shared_findings, configured_findings, random, rewind))
}

async fn send_two_rounds(target: &Target<'_>, session: &mut Session<'_>) -> Result<(), Error> {
    target.send_round(session, Round::All).await?;
    target.send_round(session, Round::All).await
}

/// Has the first user plant the marker once more, and looks for it on the second user's side.
async fn look_for_leaks(
    target: &Target<'_>,
    requests: &[RequestTemplate],
    users: &TestUsers,
    mut sessions: SessionPair<'_>,
) -> Result<LeakFindings, Error> {
    target.send_round(&mut sessions.first, Round::All).await?;
    // Both users' instances are searched now, before the second user's requests can overwrite the marker.
    let early = target
        .search(&sessions.first)
        .and_then(|first| Ok((first, target.search(&sessions.second)?)));
    target.send_round(&mut sessions.second, Round::ReadOnly).await?;
    target.send_round(&mut sessions.second, Round::All).await?;
    let late = target.search(&sessions.second);
    let searches = early.and_then(|(first, second_before)| {
        Ok(Searches { first, second_before, second_after: late? })
    });
    let mut findings = LeakFindings::evaluate(requests, users, &sessions, searches);
    target.search_tables(&mut findings).await.map(|()| findings)
}
