//! Every command, flag, variable, route, field and value of a release is still there, unless the changelog names it.
//!
//! `KEEP=interface-VERSION` stores those of today's build under that name.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::support::{Rig, Walback, kept};

/// A line for the command and for each of its flags and variables, and then the same for its subcommands.
fn commands(walback: &Walback, command: &[&str], lines: &mut Vec<String>) {
    let help = walback.run(&[command, &["--help"]].concat()).exits(0).stdout;
    let name = [&["walback"], command].concat().join(" ");
    lines.push(name.clone());
    // The description of a flag is indented further.
    let flag_lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags = flag_lines.flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')));
    let words = help.split(|c: char| !c.is_ascii_uppercase() && c != '_');
    let variables = words.filter(|word| word.starts_with("WALBACK_"));
    lines.extend(flags.chain(variables).map(|word| format!("{name} {}", word.trim_end_matches(','))));
    let listed = help.split_once("\nCommands:\n").map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
    for line in listed.lines().filter(|line| !line.starts_with("   ")) {
        let subcommand = line.split_whitespace().next().unwrap();
        if subcommand != "help" {
            commands(walback, &[command, &[subcommand]].concat(), lines);
        }
    }
}

/// A line for each field and fixed value under `place`. Types are left out, as no client sees their names.
fn fields(document: &Value, schema: &Value, place: &str, within: &[&str], lines: &mut BTreeSet<String>) {
    if let Some(reference) = schema["$ref"].as_str().filter(|reference| !within.contains(reference)) {
        fields(document, document.pointer(&reference[1..]).unwrap(), place, &[within, &[reference]].concat(), lines);
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        lines.insert(format!("{place} {name}"));
        fields(document, field, &format!("{place} {name}"), within, lines);
    }
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    lines.extend(list("enum").filter_map(Value::as_str).map(|value| format!("{place} = {value}")));
    let parts = ["allOf", "oneOf", "anyOf"].into_iter().flat_map(list);
    for part in parts.chain(schema.get("items")).chain(schema.get("additionalProperties")) {
        fields(document, part, place, within, lines);
    }
}

fn routes(document: &Value) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, route) in methods.as_object().unwrap() {
            let name = format!("{method} {path}");
            for parameter in route["parameters"].as_array().into_iter().flatten() {
                lines.insert(format!("{name} ? {}", parameter["name"].as_str().unwrap()));
            }
            let replies =
                route["responses"].as_object().unwrap().iter().map(|(status, reply)| (status.as_str(), reply));
            for (part, body) in replies.chain([("takes", &route["requestBody"])]) {
                for content in body["content"].as_object().into_iter().flat_map(|types| types.values()) {
                    fields(document, &content["schema"], &format!("{name} {part}"), &[], &mut lines);
                }
            }
            lines.insert(name);
        }
    }
    lines
}

#[test]
fn the_names_of_every_release_are_kept() {
    let Rig { walback, .. } = &Rig::new("");
    let (mut usage, document) = (Vec::new(), walback.get("/openapi.json"));
    commands(walback, &[], &mut usage);
    if let Some(dir) = kept::wanted("interface-") {
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("commands.txt"), usage.join("\n") + "\n").unwrap();
        fs::write(dir.join("openapi.json"), format!("{document}\n")).unwrap();
    }
    let today: BTreeSet<_> = routes(&document).into_iter().chain(usage).collect();
    let samples = ["walback follow add --delay", "walback serve WALBACK_RETAIN", "post /v1/plans takes kind = redo"];
    assert!(samples.iter().all(|sample| today.contains(*sample)));

    for dir in kept::all("interface-") {
        let mut released = routes(&serde_json::from_slice(&fs::read(dir.join("openapi.json")).unwrap()).unwrap());
        released.extend(fs::read_to_string(dir.join("commands.txt")).unwrap().lines().map(str::to_owned));
        let is_announced = |line: &&String| {
            let removal = format!("`{}` is removed", line.rsplit(' ').next().unwrap());
            include_str!("../../../CHANGELOG.md").contains(&removal)
        };
        let lost: Vec<_> = released.difference(&today).filter(|line| !is_announced(line)).collect();
        assert!(
            lost.is_empty(),
            "{} has these, and the changelog does not say they are removed: {lost:#?}",
            dir.display()
        );
    }
}
