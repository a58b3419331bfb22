//! Messages name the right line and cause, and limits hold.

use std::collections::BTreeMap;

use super::*;

fn parse(text: &str) -> Result<File> {
    File::parse("f".into(), text.into(), |_, _| true)
}

fn place(text: &str, field: &str) -> String {
    parse(text).unwrap().documents().last().unwrap().message(field, "bad")
}

/// The first error in reading `text`, with its lists and their objects.
fn refusal(text: &str) -> String {
    fn read(document: Document) -> Result<()> {
        if document.is_list() { document.items()?.try_for_each(read) } else { document.value().map(drop) }
    }
    parse(text).and_then(|file| file.documents().try_for_each(read)).unwrap_err().to_string()
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let file = parse(&format!("a: {text}")).unwrap();
    let document = file.documents().next().unwrap();
    let fields = document.decode::<BTreeMap<String, T>>(&document.value().unwrap());
    fields.map(|mut fields| fields.remove("a").unwrap()).map_err(|error| error.to_string())
}

#[test]
fn a_message_names_the_line_of_its_field() {
    let yaml = "a: 1\n---\n---\n# note\nspec:\n  ports:\n  - port: 1\n  - name: x\n    port: 2\n";
    assert_eq!(place(yaml, "spec.ports[1].port"), "f:9: spec.ports[1].port: bad");
    assert_eq!(place(yaml, "spec.ports[1].absent"), "f:8: spec.ports[1].absent: bad");
    assert_eq!(place(yaml, "absent"), "f:5: absent: bad");
    assert_eq!(place(&yaml.replace('\n', "\r\n"), "spec.ports"), "f:6: spec.ports: bad");
    assert_eq!(place("m:\n  a: 1\n  a.io/b: 2\n", "m.a.io/b"), "f:3: m.a.io/b: bad");
    assert_eq!(place("a: |\n  x\n  y\nb:\n- 1\n\n- 2\n", "b[1]"), "f:7: b[1]: bad");
    assert_eq!(place("{\"a\": 1}\n{\n\t\"a\": 1,\n\t\"b\": 2\n}", "b"), "f:4: b: bad");
}

#[test]
fn aliases_are_expanded_and_shift_no_line() {
    let yaml = "a: &a\n  x: 1\n  z: 2\nb: *a\nc:\n  <<: *a\n  w: 3\nd: [*a]\ne: 4\n";
    assert_eq!(place(yaml, "b.z"), "f:4: b.z: bad");
    assert_eq!(place(yaml, "e"), "f:9: e: bad");
    let file = parse(yaml).unwrap();
    let document = file.documents().next().unwrap();
    assert_eq!(document.value().unwrap()["c"], serde_json::json!({"x": 1, "z": 2, "w": 3}));
}

#[test]
fn a_label_that_looks_like_a_huge_number_spoils_nothing() {
    assert_eq!(place("labels: {commit: 12e4567}\nspec: 1\n", "spec"), "f:2: spec: bad");
}

#[test]
fn a_syntax_error_names_its_line() {
    assert!(refusal("a: 1\nb: 2\nc: d: 3\n").starts_with("f:3: "));
    assert!(refusal("{\n\"a\": 1,\n\"b\": [").starts_with("f:3: "));
}

#[test]
fn what_a_web_page_adds_is_named() {
    assert!(refusal("```yaml\na: 1\n```\n").starts_with("f:1: found a Markdown fence"));
    assert!(refusal("a:\u{a0}1\nb: 2\n").starts_with("f:1: found a no-break space"));
    assert!(refusal("// note\n{\n  \"a\": 1\n}\n").starts_with("f:1: found a // comment"));
}

#[test]
fn a_type_error_names_the_field_and_the_value() {
    let error = decode::<i64>("'80'").unwrap_err();
    assert!(error.starts_with("f:1: a: ") && error.contains(r#"string "80""#), "{error}");
    let error = decode::<String>("80").unwrap_err();
    assert!(error.starts_with("f:1: a: ") && error.contains("expected a string"), "{error}");
}

#[test]
fn numbers_are_read_as_kubernetes_reads_them() {
    for text in
        ["80", "+80", "80.0", "8e1", "0120", "0o120", "0x50", "0b1010000", "8_0", "80_", "080", "0_1__20"]
    {
        assert_eq!(decode::<i64>(text), Ok(80), "{text}");
        assert_eq!(decode::<Vec<i64>>(&format!("[&n {text}, *n]")), Ok(vec![80, 80]), "{text}");
    }
    assert_eq!(decode::<f64>("18446744073709551616"), Ok(2f64.powi(64)));
    for (text, expected) in [
        ("'080'", "080"),
        ("\"0120\"", "0120"),
        ("!!str 080", "080"),
        ("|-\n  080\n", "080"),
        ("1:20", "1:20"),
    ] {
        assert_eq!(decode::<String>(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn of_a_repeated_key_the_last_counts_and_is_named() {
    let yaml = "a: {x: 1}\nb:\n- c: 1\n  c: 2\n  c: 3\na: {z: 2}\n";
    let json = "{\"a\": {\"x\": 1},\n\"b\":\n[{\"c\": 1,\n\"c\": 2,\n\"c\": 3}],\n\"a\": {\"z\": 2}}";
    for text in [yaml, json] {
        let file = parse(text).unwrap();
        let document = file.documents().next().unwrap();
        assert_eq!(document.value().unwrap(), serde_json::json!({"a": {"z": 2}, "b": [{"c": 3}]}));
        assert_eq!(document.repeated_keys(), ["b[0].c", "a"]);
        assert_eq!(document.message("b[0].c", "bad"), "f:5: b[0].c: bad");
    }
}

#[test]
fn nesting_aliases_and_objects_are_bounded() {
    let levels = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    for (text, cause) in [
        ("[".repeat(100_000), "EOF"),
        ("[".repeat(100_000) + &"]".repeat(100_000), "nested beyond the limit"),
        ("{\"a\":".repeat(1000) + "1" + &"}".repeat(1000), "nested too deeply"),
        ("- ".repeat(100_000), "too complex"),
        (format!("a0: &a0 x\n{}", levels.collect::<String>()), "too complex"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000)), "too complex"),
        (format!("{{\"a\": \"{}\"}}", "x".repeat(OBJECT_LIMIT)), "larger than the limit"),
    ] {
        let refusal = refusal(&text);
        assert!(refusal.starts_with("f:") && refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn thousands_of_documents_are_fine() {
    assert_eq!(parse(&"---\nkind: ConfigMap\n".repeat(3000)).unwrap().documents().count(), 3000);
}
