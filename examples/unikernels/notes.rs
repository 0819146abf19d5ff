//! Keeps the JSON notes that are posted to it, for as long as the instance lives.

#![no_std]
#![no_main]

use ppce_guest::{Request, Response, Value, Vec, json, log, now, random, serve};

fn handle(notes: &mut Vec<Value>, request: &Request) -> Response {
    if request.method() == "POST" {
        let Ok(note) = request.json::<Value>() else {
            return Response::text("that is not JSON\n").with_status(400);
        };
        notes.push(json!({ "id": random(), "at": now().as_secs(), "note": note }));
        log!("{} notes", notes.len());
    }
    Response::json(&json!({ "user": request.user(), "notes": notes }))
}

serve!({
    let mut notes = Vec::new();
    move |request| handle(&mut notes, request)
});
