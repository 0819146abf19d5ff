//! Passes what follows /relay on to the instance API, as tests/apps/probe.py does. Its other paths
//! use the rest of the client.

#![no_std]
#![no_main]

use ppce_guest::{
    Error, Folder, Request, Response, Service, api, encode, format, json, people, serve,
};

fn handle(request: &Request) -> Result<Response, Error> {
    if let Some(start) = request.path().find("/relay/") {
        return relay(request, &request.path()[start + 6..]);
    }
    match request.path() {
        "/client" => client(),
        "/service" => {
            let mut service = Service::connect(
                request.query("port").and_then(|it| it.parse().ok()).unwrap_or(1),
            )?;
            service.write(request.body())?;
            let mut buffer = [0; 100];
            let length = service.read(&mut buffer);
            Ok(Response::new("text/plain", &buffer[..length]))
        }
        _ => Ok(Response::text("no such path\n").with_status(404)),
    }
}

fn relay(request: &Request, path: &str) -> Result<Response, Error> {
    let [after, limit] =
        ["after", "limit"].map(|name| encode(&request.query(name).unwrap_or_default()));
    let onward = Request::new(request.method(), &format!("{path}?after={after}&limit={limit}"));
    let onward = request.headers().fold(onward, |onward, (name, value)| {
        onward.with_header(name.trim_start_matches("X-Relay-"), value)
    });
    let answer = api(&onward.with_body(request.body()))?;
    let response =
        Response::new(answer.header("content-type").unwrap_or("text/plain"), answer.body());
    let passed = ["ETag", "Link", "Content-Range", "X-Ppce-Author", "X-Ppce-Instance"];
    let passed = passed
        .iter()
        .filter_map(|name| Some((name.replace("X-Ppce-", "X-Inner-"), answer.header(name)?)));
    Ok(passed.fold(response.with_status(answer.status()), |response, (name, value)| {
        response.with_header(&name, value)
    }))
}

fn client() -> Result<Response, Error> {
    let (folder, key) = (Folder::of("sessions", "alice"), "a b/ø?.txt");
    let first = folder.put_if(key, None, "text/plain", "one")?;
    let taken = folder.put_if(key, None, "text/plain", "two").map_err(|it| it.status());
    let second = folder.put_if(key, Some(&first), "text/x-note", "three")?;
    let record =
        folder.get(key)?.map(|it| json!([it.body(), it.content_type(), it.etag() == second]));
    let (keys, deleted) = (folder.keys()?, [folder.delete(key)?, folder.delete(key)?]);
    let refused =
        Folder::of("sessions", "bob").get(key).map_err(|it| (it.status(), format!("{it}")));
    Ok(Response::json(&json!({
        "taken": taken.err(), "record": record, "keys": keys.len(), "first key": keys.first(), "deleted": deleted,
        "gone": folder.get(key)?.is_none(), "refused": refused.err(), "people": people("sessions")?, "label": ppce_guest::label()?,
    })))
}

serve!(|request| handle(request).unwrap_or_else(Response::from));
