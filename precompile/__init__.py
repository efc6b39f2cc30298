"""Function + shapes -> executable. Internal to tpu-mm: nothing here is a public interface."""
