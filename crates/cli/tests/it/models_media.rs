//! Attachments on their way to the model.

use std::io::Cursor;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::{ImageFormat, RgbImage};
use qwen_testkit::model::{Model, Received, error, text};
use serde_json::{Value, json};

use crate::models::{APIS, read, set_up};

fn png(width: u32, height: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    RgbImage::new(width, height).write_to(&mut Cursor::new(&mut bytes), ImageFormat::Png).unwrap();
    bytes
}

/// The request that follows the model's reading of a file.
fn after_reading(api: &str, generation: Value, name: &str, bytes: &[u8]) -> Received {
    let model = Model::script([read(name), text("seen")]);
    let sandbox = set_up(api, &model, generation);
    sandbox.write(name, bytes);
    sandbox.run(&["-p", "go"]).ok();
    model.last()
}

#[test]
fn an_image_reaches_each_api_under_its_true_type() {
    let (bytes, data) = (png(2, 2), BASE64_STANDARD.encode(png(2, 2)));
    let url = json!(format!("data:image/png;base64,{data}"));
    let source = json!({"type": "base64", "media_type": "image/png", "data": data});
    let places =
        [("/content/1/image_url/url", &url), ("/content/1/image_url", &url), ("/content/0/content/1/source", &source)];
    for (api, (place, expected)) in APIS.into_iter().zip(places) {
        let request = after_reading(api, json!({}), "misnamed.jpg", &bytes);
        let last = request.messages().last().unwrap();
        assert_eq!((&last["role"], last.pointer(place)), (&json!("user"), Some(expected)));
    }
}

#[test]
fn a_large_image_is_shrunk() {
    let request = after_reading("anthropic", json!({}), "wide.png", &png(9000, 90));
    let data = request.messages()[2]["content"][0]["content"][1]["source"]["data"].as_str().unwrap();
    let image = image::load_from_memory(&BASE64_STANDARD.decode(data).unwrap()).unwrap();
    assert_eq!((image.width(), image.height()), (2000, 20));
}

#[test]
fn what_the_model_cannot_take_becomes_a_note() {
    for (generation, bytes, reason) in [
        (json!({"modalities": {"image": false}}), png(2, 2), "does not take"),
        (json!({}), png(2, 2)[..40].to_vec(), "damaged"),
        (json!({}), b"BM\0\0 a bitmap".to_vec(), "no format"),
    ] {
        let request = after_reading("openai", generation, "x.png", &bytes);
        assert!(
            request.last_result().contains(reason) && !request.body().contains("base64,"),
            "{}",
            request.last_result()
        );
    }
}

#[test]
fn audio_goes_only_to_a_model_that_hears() {
    let wav = b"RIFF\0\0\0\0WAVEfmt ";
    let request = after_reading("openai", json!({"modalities": {"audio": true}}), "x.wav", wav);
    assert_eq!(
        request.messages()[4]["content"][1]["input_audio"],
        json!({"data": BASE64_STANDARD.encode(wav), "format": "wav"})
    );
    assert!(after_reading("openai", json!({}), "x.wav", wav).last_result().contains("not shown"));
}

#[test]
fn a_refused_image_is_dropped_and_the_conversation_goes_on() {
    let model = Model::script([read("x.png"), error(500, "image input is not supported"), read("a.txt"), text("done")]);
    let sandbox = set_up("openai", &model, json!({}));
    sandbox.write("x.png", png(2, 2));
    sandbox.run(&["-p", "go"]).ok().prints("done").warns("without attachments");
    let sent: Vec<_> = model.requests().iter().map(|request| request.body().contains("image_url")).collect();
    assert_eq!(sent, [false, true, false, false]);
}
